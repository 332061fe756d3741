"""From events to records, and from records to who held what and when."""
