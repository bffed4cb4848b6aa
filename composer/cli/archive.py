"""Old names, until their users have changed over."""

from composer.cli.options import archive_option  # noqa: F401
from composer.daemon.session import SessionSetup

archived = SessionSetup.with_archive
