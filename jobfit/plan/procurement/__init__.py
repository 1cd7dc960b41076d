"""Ranks the packages of servers that a budget can buy."""
