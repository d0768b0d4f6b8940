//! What a verified token says of a person.

use serde_json::{Map, Value};
use tacho_store::Person;

use super::TokenError;
use crate::config::{OidcSettings, is_valid_name};

pub struct Claims(pub(super) Map<String, Value>);

impl Claims {
    /// A claim by its name, or by a path with dots such as Keycloak's `realm_access.roles`.
    pub fn get(&self, name: &str) -> Option<&Value> {
        let by_path = || {
            let mut steps = name.split('.');
            let first = self.0.get(steps.next()?)?;
            steps.try_fold(first, |value, step| value.get(step))
        };
        self.0.get(name).or_else(by_path).filter(|value| !value.is_null())
    }

    /// A claim that is one string or a list of them.
    pub fn strings(&self, name: &str) -> Vec<String> {
        let values = self.get(name).map_or(&[][..], |value| {
            value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
        });
        values.iter().filter_map(Value::as_str).map(String::from).collect()
    }

    /// The person's name, as `claim` has it. With none, it is their email address if the token has one.
    pub fn name(&self, claim: Option<&str>) -> Result<String, TokenError> {
        let claim = claim.unwrap_or(if self.get("email").is_some() { "email" } else { "sub" });
        // Some providers let anyone enter any address.
        if claim == "email"
            && self
                .get("email_verified")
                .is_some_and(|verified| verified == false || verified == "false")
        {
            return Err(TokenError::invalid(
                "has an email address that is not verified; have the provider verify it, or set another 'user_claim'",
            ));
        }
        let name = match self.get(claim) {
            Some(Value::String(name)) => name.trim().to_owned(),
            Some(Value::Number(number)) => number.to_string(),
            _ => String::new(),
        };
        Some(name)
            .filter(|name| is_valid_name(name))
            .ok_or_else(|| TokenError::invalid(format!("has no valid '{claim}' claim")))
    }

    pub fn person(&self, settings: &OidcSettings) -> Result<Person, TokenError> {
        let name = self.name(settings.user_claim.as_deref())?;
        Ok(Person { name, groups: self.strings(&settings.groups_claim) })
    }
}
