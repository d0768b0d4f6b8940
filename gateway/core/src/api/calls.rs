//! Which tool call a fragment belongs to.

/// Calls are searched in order for every fragment.
pub(super) const MAX_CALLS: usize = 1_024;

/// An empty id is one that was not given.
#[derive(Clone, Copy)]
pub(super) struct ToolCallIdentity<'a> {
    pub index: Option<i64>,
    pub id: &'a [u8],
}

impl ToolCallIdentity<'_> {
    /// Gemini gives no index and some engines give every call index 0, so a new id always begins a new call.
    pub fn continues(self, call: ToolCallIdentity<'_>) -> bool {
        (self.index.is_none() || self.index == call.index)
            && (self.id.is_empty() || call.id.is_empty() || self.id == call.id)
    }
}
