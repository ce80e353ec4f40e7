"""Update rules that algorithms share."""
