"""Pure maths on arrays, written once against the Array API. No I/O and no framework imports."""
