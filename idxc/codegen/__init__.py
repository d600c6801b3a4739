"""From fused modules to kernel sources and host programs."""
