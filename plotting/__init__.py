"""Host records in, matplotlib figures and the HTML report out."""
