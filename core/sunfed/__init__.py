"""What both ends share: messages, transfer, the update codec, the MQTT link and the store."""
