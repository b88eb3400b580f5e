"""What others would use in place of this library, each tuned and scored as ours is."""
