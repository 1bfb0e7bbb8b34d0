"""The short path from arrays whose memory can be used as it is to a kernel, on any device."""
