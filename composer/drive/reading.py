from composer.drive.schema import Reading as Reading
from composer.drive.schema import Side as Side
