"""The op sweep: each op on distributed tensors, against the same op on one rank."""
