from ace_tiny.checkpoint.locate import find_network

find = find_network
