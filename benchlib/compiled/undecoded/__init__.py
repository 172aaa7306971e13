"""Images that a library has opened, and whose pixels are decoded only once something needs them."""
