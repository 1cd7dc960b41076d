"""Reads tables and logs as schedulers print them and as spreadsheets save them."""
