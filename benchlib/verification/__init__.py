"""Is this loader right?"""
