"""What a crew can do besides its work: be trained, be scored, and chat."""
