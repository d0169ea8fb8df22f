"""One module per wire format. Each builds a request's body and reads a reply, with no I/O."""
