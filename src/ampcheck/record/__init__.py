"""Records any network, optimizer and scaler on a rank, and joins the ranks' records."""
