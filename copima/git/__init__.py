"""Git's wire protocol, its program and its output formats. No Git process uses the network or receives a secret."""
