"""Back ends, each of which implements `sennit.program.protocols.Backend`."""
