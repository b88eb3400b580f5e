"""The online learners that ViOL can use."""
