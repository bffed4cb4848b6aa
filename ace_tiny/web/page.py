"""Now in guard.py."""

from ace_tiny.web.guard import add_page as add_page
