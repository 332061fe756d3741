"""The PostgreSQL adapter: tables, writes and queries."""
