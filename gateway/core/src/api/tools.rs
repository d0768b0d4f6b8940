//! Tells the tools that a client runs from those that a provider runs, wherever a request declares them.

use crate::wire::json::{JsonError, Kind, Scanner};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct ToolKinds {
    /// Whether any is not a plain function.
    pub has_other_than_functions: bool,
    pub has_hosted: bool,
    /// Whether any hosted one is not a web search.
    pub has_other_hosted: bool,
    /// The sum of the `max_uses` of the web searches that have one.
    pub max_searches: u64,
    pub has_unlimited_search: bool,
    pub search_size: Option<&'static str>,
}

/// Who runs a tool of some type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Runner {
    Client,
    Provider,
    /// The provider, unless the tool's `execution` or `environment` says otherwise.
    Either,
}

impl Runner {
    /// A type that is not known is taken for hosted. Anthropic's types end in a date.
    pub fn of_type(kind: &[u8]) -> Runner {
        let dated: [&[u8]; 6] =
            [b"bash_", b"text_editor_", b"computer", b"browser_toolset_", b"memory_", b"wait_"];
        match kind {
            b"function" | b"custom" | b"namespace" | b"local_shell" | b"apply_patch" => {
                Runner::Client
            }
            b"tool_search" | b"shell" | b"video_read" => Runner::Either,
            _ if dated.iter().any(|name| kind.starts_with(name)) => Runner::Client,
            _ => Runner::Provider,
        }
    }
}

impl ToolKinds {
    pub fn merge(&mut self, more: ToolKinds) {
        self.has_other_than_functions |= more.has_other_than_functions;
        self.has_hosted |= more.has_hosted;
        self.has_other_hosted |= more.has_other_hosted;
        self.max_searches = self.max_searches.saturating_add(more.max_searches);
        self.has_unlimited_search |= more.has_unlimited_search;
        self.search_size = self.search_size.or(more.search_size);
    }

    /// Reads a list of tools, or the `add` and `replace` lists of a Responses `configuration_update`.
    pub fn read_list(&mut self, scanner: &mut Scanner<'_>) -> Result<(), JsonError> {
        if scanner.peek()? != Kind::Object {
            return scanner.if_array(|scanner| self.read_tool(scanner));
        }
        scanner.object(|scanner, member| match &*member.name {
            b"remove" => scanner.skip(),
            _ => scanner.if_array(|scanner| self.read_tool(scanner)),
        })
    }

    /// Every member is looked at, since providers differ on which of two with one name counts.
    pub fn read_tool(&mut self, scanner: &mut Scanner<'_>) -> Result<(), JsonError> {
        let mut may_be_hosted = false;
        let mut is_search = false;
        let mut max_uses = None;
        let mut is_local = None;
        let mut note_place = |is_here: bool| is_local = Some(is_here && is_local != Some(false));
        scanner.if_object(|scanner, member| {
            match &*member.name {
                b"tools" => self.read_list(scanner)?,
                b"definition" => self.read_tool(scanner)?,
                b"max_uses" => {
                    max_uses = max_uses.max(scanner.value()?.as_i64().filter(|uses| *uses > 0))
                }
                b"search_context_size" => {
                    let size = scanner.value()?.inner();
                    self.search_size =
                        ["low", "high"].into_iter().find(|known| known.as_bytes() == size);
                }
                b"execution" => note_place(scanner.value()?.inner() == b"client"),
                b"environment" => note_place(scanner.value()?.get("type").inner() == b"local"),
                name if name.eq_ignore_ascii_case(b"type") => {
                    let kind = scanner.value()?;
                    // These types only wrap a tool, or point at one that is declared elsewhere.
                    let is_wrapper = kind.is_null()
                        || kind.inner().ends_with(b"_reference")
                        || kind.inner().ends_with(b"definition");
                    if !is_wrapper {
                        let runner = Runner::of_type(kind.inner());
                        self.has_other_than_functions |= kind.inner() != b"function";
                        self.has_hosted |= runner == Runner::Provider;
                        let names_search = kind.inner().starts_with(b"web_search");
                        is_search |= names_search;
                        self.has_other_hosted |= runner == Runner::Provider && !names_search;
                        may_be_hosted |= runner == Runner::Either;
                    }
                }
                _ => scanner.skip()?,
            }
            Ok::<_, JsonError>(())
        })?;
        let is_hosted_by_place = may_be_hosted && is_local != Some(true);
        self.has_hosted |= is_hosted_by_place;
        self.has_other_hosted |= is_hosted_by_place;
        match max_uses {
            Some(uses) if is_search => {
                self.max_searches = self.max_searches.saturating_add(uses.unsigned_abs())
            }
            _ => self.has_unlimited_search |= is_search,
        }
        Ok(())
    }
}
