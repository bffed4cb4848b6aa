from composer.drive.schema import RESTS as RESTS
from composer.drive.schema import DriveEvent as DriveEvent
from composer.drive.schema import Kind as Kind
