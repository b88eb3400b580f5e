"""`Backward`: fitted backward induction, with two small networks a level."""
