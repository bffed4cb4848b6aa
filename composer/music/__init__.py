"""The musical decisions: score, roles, prompts, timeline, policy, section checks and gestures. No socket, thread or clock."""
