"""Images, video, data sets, corruptions and stream orders."""
