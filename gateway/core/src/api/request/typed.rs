//! Reads a field's value as one type, or refuses the request in words that name the field.

use super::MAX_CHOICES;
use crate::api::error::{ApiError, Code, excerpt};
use crate::wire::json::{Kind, Scanner, Value};

pub(super) fn given_twice(name: &'static str) -> ApiError {
    ApiError::in_field(
        Code::DuplicateField,
        name,
        "is given twice; engines differ on which one counts",
    )
}

/// Go's JSON decoder, and so Ollama, matches names without regard to case. It would obey `"Model"`
/// after the gateway had checked `"model"`.
pub(super) fn reject_case_variant(
    name: &str,
    mut read: impl Iterator<Item = &'static str>,
) -> Result<(), ApiError> {
    if name.bytes().all(|byte| byte.is_ascii() && !byte.is_ascii_uppercase()) {
        return Ok(());
    }
    let fold = |letter: char| match letter {
        '\u{17f}' => 's',
        '\u{212a}' => 'k',
        other => other.to_ascii_lowercase(),
    };
    match read.find(|proper| name.chars().map(fold).eq(proper.chars())) {
        None => Ok(()),
        Some(proper) => {
            let problem = format!("is spelled '{}'; write it in lower case", excerpt(name, 64));
            Err(ApiError::in_field(Code::DuplicateField, proper, problem))
        }
    }
}

/// Checks that the next value is null or of one of `kinds`, without passing it.
pub(super) fn require(
    scanner: &mut Scanner<'_>,
    name: &'static str,
    kinds: &[Kind],
) -> Result<(), ApiError> {
    let kind = scanner.peek()?;
    if kind == Kind::Null || kinds.contains(&kind) {
        return Ok(());
    }
    // If it is no value at all, that is the better thing to say.
    scanner.skip()?;
    let wanted: Vec<_> = kinds.iter().map(|kind| kind.described()).collect();
    let problem = format!("must be {}, not {}", wanted.join(" or "), kind.described());
    Err(ApiError::in_field(Code::InvalidType, name, problem))
}

fn nullable<'a>(
    scanner: &mut Scanner<'a>,
    name: &'static str,
    kind: Kind,
) -> Result<Option<Value<'a>>, ApiError> {
    require(scanner, name, &[kind])?;
    Ok(Some(scanner.value()?).filter(|value| !value.is_null()))
}

pub(super) fn flag(scanner: &mut Scanner<'_>, name: &'static str) -> Result<bool, ApiError> {
    Ok(nullable(scanner, name, Kind::Bool)?.is_some_and(Value::is_truthy))
}

pub(super) fn text(
    scanner: &mut Scanner<'_>,
    name: &'static str,
) -> Result<Option<String>, ApiError> {
    let decode = |value: Value<'_>| {
        let text = value.as_str().map(|text| text.into_owned());
        text.ok_or_else(|| ApiError::in_field(Code::InvalidValue, name, "is not valid Unicode"))
    };
    nullable(scanner, name, Kind::String)?.map(decode).transpose()
}

pub(super) fn integer(
    scanner: &mut Scanner<'_>,
    name: &'static str,
) -> Result<Option<i64>, ApiError> {
    let decode = |value: Value<'_>| {
        value
            .as_i64()
            .ok_or_else(|| ApiError::in_field(Code::InvalidType, name, "must be an integer"))
    };
    nullable(scanner, name, Kind::Number)?.map(decode).transpose()
}

pub(super) fn choice_count(scanner: &mut Scanner<'_>, name: &'static str) -> Result<u32, ApiError> {
    let count = u32::try_from(integer(scanner, name)?.unwrap_or(1)).ok();
    count.filter(|count| (1..=MAX_CHOICES).contains(count)).ok_or_else(|| {
        ApiError::in_field(Code::InvalidValue, name, format!("must be from 1 to {MAX_CHOICES}"))
    })
}
