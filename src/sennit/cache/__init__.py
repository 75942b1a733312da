"""Keys, values and states under one budget. Everything here works on integers and touches no tensor."""
