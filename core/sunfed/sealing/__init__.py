"""Seals messages from end to end, so that the broker can neither read nor forge them.

A TLS 1.3 handshake through the broker proves both certificates and carries fresh keys. Each message is then sealed by
itself, since a TLS stream would not outlive a lost one. Keys are never stored, so no restart can repeat a nonce.
"""
