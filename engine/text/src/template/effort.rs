//! `reasoning_effort`, as the variables that templates read.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::{Reasoning, Template};
use crate::formats::harmony;

/// The variables that turn reasoning on and off. Granite 3 and DeepSeek read the second.
pub(super) const SWITCHES: [&str; 2] = ["enable_thinking", "thinking"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Effort {
    None,
    Minimal,
    Low,
    Medium,
    High,
    XHigh,
    Max,
}

impl Template {
    /// A template takes no notice of the variables that it does not read.
    pub(super) fn set_effort(&self, effort: Effort, variables: &mut Map<String, Value>) {
        for switch in SWITCHES {
            variables.insert(switch.into(), (effort != Effort::None).into());
        }
        // gpt-oss was trained with three levels.
        let level = if self.reasoning == Reasoning::Channel {
            effort.clamp(Effort::Low, Effort::High)
        } else {
            effort
        };
        variables.insert("reasoning_effort".into(), json!(level));
    }

    /// Ends a prompt with empty reasoning, where the template has not turned reasoning off by itself.
    pub(super) fn skip_reasoning(&self, prompt: &mut String) {
        use harmony::{CHANNEL, END, MESSAGE, START};
        match &self.reasoning {
            Reasoning::Channel => prompt.extend([CHANNEL, "analysis", MESSAGE, END, START]),
            Reasoning::Tagged(tags) => {
                let end = prompt.trim_end();
                if end.ends_with(&*tags.open) {
                    prompt.truncate(end.len());
                } else if self.always_reasons && !end.ends_with(&*tags.close) {
                    *prompt += &tags.open;
                } else {
                    return;
                }
                prompt.extend([tags.after_open, &tags.close, tags.after_close]);
            }
            Reasoning::None | Reasoning::Unreadable => {}
        }
    }
}
