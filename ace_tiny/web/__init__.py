"""What every HTTP server here shares: its address, its access control, and the frame of its web page."""
