//! A string's `pattern` and `format`, as regular expressions that must match the whole string.

/// A pattern with the look-aheads at its start taken out, each as an expression of its own.
pub(crate) struct Pattern {
    pub required: Vec<String>,
    pub forbidden: Vec<String>,
}

const ANYTHING: &str = "(?s:.*)";
const MAX_LOOK_AHEADS: usize = 16;

impl Pattern {
    pub fn parse(pattern: &str) -> Result<Pattern, String> {
        let mut parsed = Pattern { required: Vec::new(), forbidden: Vec::new() };
        let mut rest = pattern.to_owned();
        for _ in 0..MAX_LOOK_AHEADS {
            let is_look_ahead = rest.starts_with("^(?=") || rest.starts_with("^(?!");
            let end = top_level(&rest).find(|(_, letter)| *letter == ')');
            let Some((end, _)) = end.filter(|_| is_look_ahead && branches(&rest).len() == 1) else {
                break;
            };
            let list =
                if rest.starts_with("^(?=") { &mut parsed.required } else { &mut parsed.forbidden };
            list.push(whole_match(&rest[4..end], true));
            rest = format!("^{}", &rest[end + 1..]);
        }
        parsed.required.push(whole_match(&rest, false));
        if parsed.required.iter().chain(&parsed.forbidden).any(|regex| has_look_around(regex)) {
            return Err("a pattern looks ahead or behind, other than at its start".into());
        }
        Ok(parsed)
    }
}

pub(crate) fn has_look_around(pattern: &str) -> bool {
    let starts = ["(?=", "(?!", "(?<=", "(?<!"];
    syntax(pattern).any(|(at, _)| starts.iter().any(|start| pattern[at..].starts_with(start)))
}

/// A pattern may match anywhere in a string, unless it is anchored.
fn whole_match(pattern: &str, is_at_start: bool) -> String {
    let anchored = |branch: &str| {
        let has_end = syntax(branch).last() == Some((branch.len().saturating_sub(1), '$'));
        let (branch, after) =
            if has_end { (&branch[..branch.len() - 1], "") } else { (branch, ANYTHING) };
        let before = if is_at_start || branch.starts_with('^') { "" } else { ANYTHING };
        format!("{before}(?:{}){after}", branch.strip_prefix('^').unwrap_or(branch))
    };
    branches(pattern).into_iter().map(anchored).collect::<Vec<_>>().join("|")
}

fn branches(pattern: &str) -> Vec<&str> {
    let bars = top_level(pattern).filter(|(_, letter)| *letter == '|').map(|(at, _)| at);
    let mut start = 0;
    let branch = |end: usize| &pattern[std::mem::replace(&mut start, end + 1)..end];
    bars.chain([pattern.len()]).map(branch).collect()
}

/// The characters of [`syntax`] after which no group is open.
fn top_level(pattern: &str) -> impl Iterator<Item = (usize, char)> {
    let mut depth = 0;
    syntax(pattern).filter(move |(_, letter)| {
        depth += i32::from(*letter == '(') - i32::from(*letter == ')');
        depth == 0
    })
}

/// The characters that are neither escaped nor in a class.
fn syntax(pattern: &str) -> impl Iterator<Item = (usize, char)> {
    let mut is_escaped = false;
    let mut is_in_class = false;
    pattern.char_indices().filter(move |(_, letter)| {
        match letter {
            _ if is_escaped => is_escaped = false,
            '\\' => is_escaped = true,
            '[' => is_in_class = true,
            ']' => is_in_class = false,
            _ => return !is_in_class,
        }
        false
    })
}

/// The usual spellings of a format, which are all valid. These are the formats that llguidance
/// enforces in JSON, and it does not give out its own expressions.
pub(crate) fn format_regex(format: &str) -> Option<String> {
    const DATE: &str =
        r"\d{4}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2\d)|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)";
    const TIME: &str =
        r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)";
    const CLOCK: &str = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)";
    const LABEL: &str = r"[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?";
    const OCTET: &str = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)";
    const HEX: &str = "[0-9a-fA-F]";
    const URI_TEXT: &str = r"([A-Za-z0-9._~:/?@!$&'()*+,;=-]|%[0-9a-fA-F]{2})*";
    Some(match format {
        "date" => DATE.into(),
        "time" => TIME.into(),
        "date-time" => format!("{DATE}T{TIME}"),
        "duration" => format!(r"P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({CLOCK})?|{CLOCK}|\d+W)"),
        "email" => format!(r"[\w'+-]+(\.[\w'+-]+)*@{LABEL}(\.{LABEL})+"),
        "hostname" => format!(r"{LABEL}(\.{LABEL})*"),
        "ipv4" => format!(r"{OCTET}(\.{OCTET}){{3}}"),
        "ipv6" => {
            let group = format!("{HEX}{{1,4}}");
            format!(
                "{group}(:{group}){{7}}|({group}(:{group}){{0,3}})?::({group}(:{group}){{0,2}})?"
            )
        }
        "uuid" => format!("{HEX}{{8}}(-{HEX}{{4}}){{3}}-{HEX}{{12}}"),
        "uri" => format!("[A-Za-z][A-Za-z0-9+.-]*:{URI_TEXT}(#{URI_TEXT})?"),
        _ => return None,
    })
}
