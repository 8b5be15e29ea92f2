"""Watches any network, optimizer and scaler on a rank, and joins what the ranks saw."""
