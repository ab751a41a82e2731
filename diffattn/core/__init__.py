"""What all the other folders rest on: the families' layouts, the libraries' private parts, and limits on input."""
