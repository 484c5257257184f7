"""The desk: the coordinator's own folder of labels, the pictures that nodes send, and the page to label them on."""
