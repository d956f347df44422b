"""Any language model that writes a codec's tokens, and the codecs that turn those into audio."""
