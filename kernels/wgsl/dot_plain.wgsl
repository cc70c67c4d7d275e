fn dp4a(a: u32, b: u32) -> i32 { return dot(signed_bytes(a), signed_bytes(b)); }
