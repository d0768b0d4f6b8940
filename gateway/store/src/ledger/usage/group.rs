//! What a report is grouped by, and the groups that come of it.

use std::fmt;
use std::str::FromStr;

use tacho_core::meter::time::Timestamp;
use tacho_core::quota::calendar::{Step, Zone};

use super::scope::{Detail, Labels};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Dimension {
    Tenant,
    Key,
    EndUser,
    Session,
    /// Usage with several tags is in the group of each.
    EachTag,
    /// The value of the tag of this name.
    Tag(String),
    Model,
    ServedModel,
    Upstream,
    /// A group is divided among its units once it has been added up.
    Unit,
    Time(Step),
}

pub type Label = Option<String>;

/// A group's labels but for time, as bytes that sort as the labels do: a report has many groups, and
/// each row read must find its own. A label ends with 0. One that is there starts with 1, and has 1
/// added to each byte, which UTF-8 leaves room for.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Group(pub Vec<u8>);

/// A row's place in a report.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    /// The start of its stretch of time, in microseconds.
    pub start: i64,
    pub group: Group,
}

impl Dimension {
    pub(super) fn detail(&self) -> Detail {
        match self {
            Dimension::Model
            | Dimension::ServedModel
            | Dimension::Upstream
            | Dimension::Unit
            | Dimension::Time(_) => Detail::Model,
            Dimension::Session => Detail::Session,
            Dimension::Tenant => Detail::Tenant,
            Dimension::Key => Detail::Key,
            Dimension::EndUser | Dimension::EachTag | Dimension::Tag(_) => Detail::EndUser,
        }
    }

    pub(super) fn step(&self) -> Option<Step> {
        if let Dimension::Time(step) = self { Some(*step) } else { None }
    }
}

impl Group {
    /// Becomes in turn each group that usage with these labels is in.
    pub(super) fn for_each(
        &mut self,
        labels: &Labels<'_>,
        dimensions: &[Dimension],
        mut visit: impl FnMut(&Group),
    ) {
        let needs_tags =
            |dimension: &Dimension| matches!(dimension, Dimension::EachTag | Dimension::Tag(_));
        let tags = if dimensions.iter().any(needs_tags) { labels.tags() } else { [].into() };
        let mut visit_with = |tag: Option<&str>| {
            self.0.clear();
            for dimension in dimensions {
                let given = |label| Some(label).filter(|label: &&str| !label.is_empty());
                self.push(match dimension {
                    Dimension::Tenant => given(labels.tenant),
                    Dimension::Key => given(labels.key_id),
                    Dimension::EndUser => given(labels.end_user),
                    Dimension::Session => given(labels.session),
                    Dimension::EachTag => tag,
                    Dimension::Tag(name) => tags.get(name).map(String::as_str),
                    Dimension::Model => given(labels.model),
                    Dimension::Upstream => given(labels.upstream),
                    Dimension::ServedModel => given(labels.served_model),
                    Dimension::Unit | Dimension::Time(_) => None,
                });
            }
            visit(self)
        };
        if tags.is_empty() || !dimensions.contains(&Dimension::EachTag) {
            return visit_with(None);
        }
        for (name, value) in tags.iter() {
            visit_with(Some(&format!("{name}={value}")));
        }
    }

    /// `at` is any time within the row's period.
    pub(super) fn labels(
        &self,
        dimensions: &[Dimension],
        zone: &Zone,
        at: Timestamp,
    ) -> Vec<Label> {
        let label = |(dimension, bytes): (&Dimension, &[u8])| match dimension.step() {
            Some(step) => Some(zone.name_of(step, at)),
            None => String::from_utf8(bytes.get(1..)?.iter().map(|byte| byte - 1).collect()).ok(),
        };
        dimensions.iter().zip(self.0.split(|byte| *byte == 0)).map(label).collect()
    }

    /// The same group, with the label at `position` replaced.
    pub(super) fn with_label(&self, position: usize, label: Option<&str>) -> Group {
        let mut group = Group::default();
        for (place, bytes) in self.0.split_inclusive(|byte| *byte == 0).enumerate() {
            if place == position { group.push(label) } else { group.0.extend(bytes) }
        }
        group
    }

    fn push(&mut self, label: Option<&str>) {
        if let Some(label) = label {
            self.0.push(1);
            self.0.extend(label.bytes().map(|byte| byte + 1));
        }
        self.0.push(0);
    }
}

/// The name of its column.
impl fmt::Display for Dimension {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Dimension::Tenant => "tenant",
            Dimension::Key => "key_id",
            Dimension::EndUser => "end_user",
            Dimension::Session => "session",
            Dimension::EachTag => "tag",
            Dimension::Tag(name) => return write!(formatter, "tag:{name}"),
            Dimension::Model => "model",
            Dimension::ServedModel => "served_model",
            Dimension::Upstream => "upstream",
            Dimension::Unit => "unit",
            Dimension::Time(step) => step.into(),
        })
    }
}

impl FromStr for Dimension {
    type Err = ();

    fn from_str(name: &str) -> Result<Self, ()> {
        Ok(match name {
            "tenant" => Dimension::Tenant,
            "key" | "key_id" => Dimension::Key,
            "end_user" => Dimension::EndUser,
            "session" => Dimension::Session,
            "tag" => Dimension::EachTag,
            "model" => Dimension::Model,
            "served_model" => Dimension::ServedModel,
            "upstream" => Dimension::Upstream,
            "unit" => Dimension::Unit,
            _ => match name.strip_prefix("tag:") {
                Some(tag) if !tag.is_empty() => Dimension::Tag(tag.into()),
                _ => Dimension::Time(name.parse().map_err(drop)?),
            },
        })
    }
}
