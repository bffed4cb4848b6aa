from composer.music.roles import (
  DriveRoles as DriveRoles,
)
