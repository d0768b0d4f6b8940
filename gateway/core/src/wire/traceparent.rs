//! W3C's `traceparent` header.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Traceparent {
    pub trace: u128,
    pub span: u64,
    pub is_sampled: bool,
}

impl Traceparent {
    pub fn of(headers: &http::HeaderMap) -> Option<Traceparent> {
        let mut fields = headers.get("traceparent")?.to_str().ok()?.split('-');
        let mut hex = |digits: usize| {
            let is_hex = |field: &&str| {
                field.len() == digits
                    && field.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
            };
            u128::from_str_radix(fields.next().filter(is_hex)?, 16).ok()
        };
        let version = hex(2)?;
        let trace = hex(32)?;
        let span = hex(16)? as u64;
        let flags = hex(2)?;
        (version != 0xff && trace != 0 && span != 0).then_some(Traceparent {
            trace,
            span,
            is_sampled: flags & 1 == 1,
        })
    }

    pub fn trace_id(&self) -> String {
        format!("{:032x}", self.trace)
    }
}
