"""What learners and servers share: messages, addresses and access."""
