"""Calendars, time zones and cycles. A time is a number; for a date, the seconds since 1970."""
