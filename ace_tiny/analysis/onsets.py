from ace_tiny.analysis.spectra import TICK_RATE as TICK_RATE
from ace_tiny.analysis.spectra import onsets as onsets
