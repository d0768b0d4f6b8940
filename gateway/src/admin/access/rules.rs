//! The rule that each route has, and its enforcement.
//!
//! Another tenant's object gets the same 404 as one that does not exist, so that names and ids cannot be probed.

use std::collections::BTreeMap;

use axum::RequestExt;
use axum::body::Body;
use axum::extract::{RawPathParams, Request};
use http::Uri;
use serde_json::{Map, Value};
use tacho_core::api::error::{ApiError, Code, excerpt};
use tacho_store::DirectoryError;

use super::Principal;
use crate::admin::error::{AdminError, no_such};
use crate::admin::extract::Input;
use crate::app::{Gateway, KnownRequest};
use crate::config::Role;

/// What a member may set on a key of their own. Each can only narrow what the tenant allows them.
const FIELDS_OF_A_MEMBERS_KEY: [&str; 8] =
    ["tenant", "owner", "name", "models", "limits", "expires_at", "priority", "metadata"];

/// Every key stays in memory, revoked or not.
const MAX_BYTES_OF_A_MEMBERS_KEY: usize = 4_096;

/// An `admin` may use every route, and a `viewer` every `GET`. This says who else may.
#[derive(Clone, Copy)]
pub enum Access {
    Operators,
    /// The admins of the subject's tenant.
    TenantAdmins(Subject),
    /// Those, and the member whose own the subject is.
    Members(Subject),
    /// Even someone who has lost their roles, so that they can see that and sign out.
    Everyone,
}

/// Where a request says which tenant, and which person, it is about.
#[derive(Clone, Copy)]
pub enum Subject {
    /// The handler is given [`VisibleTenants`].
    TenantList,
    TenantInPath,
    EndUserInPath,
    KeyInPath,
    ReceiptInPath,
    RunningRequestInPath,
    /// One that has ended, runs or was refused. The handler is given [`VisibleTenants`].
    AnyRequestInPath,
    AdjustmentInPath,
    /// `tenant`, and for a member `end_user`. They are filled in if they are left out.
    UsageInQuery,
    /// The same, with `owner`.
    KeysInQuery,
    KeyInBody,
}

/// The only tenants that a list may have. Without it, there is no restriction.
#[derive(Clone)]
pub struct VisibleTenants(pub Vec<String>);

/// The tenants in which a caller has a role that a route accepts.
struct Reach<'a> {
    roles: BTreeMap<&'a str, Role>,
    person: &'a str,
}

impl Access {
    /// The roles that may use the route, for the OpenAPI document.
    pub fn roles(self, is_read: bool) -> Vec<Role> {
        let least = match self {
            Access::Operators => Role::Viewer,
            Access::TenantAdmins(_) => Role::TenantAdmin,
            Access::Members(_) | Access::Everyone => Role::Member,
        };
        let all = [Role::Admin, Role::Viewer, Role::TenantAdmin, Role::Member].into_iter();
        let viewer_may = is_read || matches!(self, Access::Everyone);
        all.filter(|role| *role >= least && (viewer_may || *role != Role::Viewer)).collect()
    }

    pub async fn enforce(
        self,
        gateway: &Gateway,
        principal: &Principal,
        request: Request,
    ) -> Result<Request, AdminError> {
        let accepted = self.roles(request.method().is_safe());
        if matches!(self, Access::Everyone)
            || principal.role.is_some_and(|role| accepted.contains(&role))
        {
            return Ok(request);
        }
        let Some(person) = &principal.name else {
            return Err(ApiError::new(Code::ReadOnlyToken, "This token may only read.").into());
        };
        let roles = principal.tenants.iter().filter(|(_, role)| accepted.contains(role));
        let reach =
            Reach { roles: roles.map(|(tenant, role)| (&**tenant, *role)).collect(), person };
        match self {
            _ if reach.roles.is_empty() => Err(not_permitted("None of your roles allows this.")),
            Access::TenantAdmins(subject) | Access::Members(subject) => {
                reach.narrow(gateway, subject, request).await
            }
            Access::Everyone | Access::Operators => Ok(request),
        }
    }
}

impl Reach<'_> {
    async fn narrow(
        &self,
        gateway: &Gateway,
        subject: Subject,
        mut request: Request,
    ) -> Result<Request, AdminError> {
        let parameters = request.extract_parts::<RawPathParams>().await;
        let parameters: Vec<&str> = parameters.iter().flatten().map(|(_, value)| value).collect();
        let [first, second] =
            [0, 1].map(|position| parameters.get(position).copied().unwrap_or_default());
        let (directory, ledger) = (&gateway.store.directory, &gateway.store.ledger);
        let refusal: Option<AdminError> = match subject {
            Subject::TenantList => {
                request.extensions_mut().insert(self.visible_tenants());
                None
            }
            Subject::TenantInPath | Subject::EndUserInPath => {
                let tenant = directory.tenant_name(first);
                if self.roles.contains_key(&*tenant) {
                    (!self.covers(&tenant, Some(second))).then(|| no_such("end user"))
                } else {
                    Some(DirectoryError::NoSuchTenant.into())
                }
            }
            Subject::KeyInPath => {
                let key = directory
                    .cached_key(first)
                    .filter(|key| self.covers(&key.tenant, key.settings.owner.as_deref()));
                key.is_none().then(|| DirectoryError::NoSuchKey.into())
            }
            Subject::ReceiptInPath => {
                let receipt = gateway
                    .receipt(first)
                    .await?
                    .filter(|receipt| self.covers(&receipt.tenant, receipt.end_user.as_deref()));
                receipt.is_none().then(|| no_such("receipt"))
            }
            Subject::AnyRequestInPath => {
                let found = gateway.find_request(first).await?;
                let owner = found.as_ref().and_then(KnownRequest::owner);
                request.extensions_mut().insert(self.visible_tenants());
                (!owner.is_some_and(|(tenant, person)| self.covers(tenant, person)))
                    .then(|| no_such("request"))
            }
            Subject::AdjustmentInPath => {
                let adjustment = ledger
                    .adjustment(first.into())
                    .await?
                    .filter(|found| self.covers(&found.correction.tenant, None));
                adjustment.is_none().then(|| no_such("adjustment"))
            }
            Subject::RunningRequestInPath => {
                (!self.runs(gateway, first).await).then(|| no_such("running request"))
            }
            Subject::UsageInQuery => return self.narrow_query(request, "end_user"),
            Subject::KeysInQuery => return self.narrow_query(request, "owner"),
            Subject::KeyInBody => return self.narrow_new_key(gateway, request).await,
        };
        refusal.map_or(Ok(request), Err)
    }

    fn visible_tenants(&self) -> VisibleTenants {
        VisibleTenants(self.roles.keys().map(|name| name.to_string()).collect())
    }

    /// Whether the caller may reach something of `tenant` that is `person`'s.
    fn covers(&self, tenant: &str, person: Option<&str>) -> bool {
        self.roles
            .get(tenant)
            .is_some_and(|role| *role == Role::TenantAdmin || person == Some(self.person))
    }

    async fn runs(&self, gateway: &Gateway, id: &str) -> bool {
        for tenant in self.roles.keys().filter(|tenant| self.covers(tenant, None)) {
            let running =
                gateway.running_anywhere(Some(tenant.to_string()), None, usize::MAX).await;
            if running.iter().any(|request| request.id.as_str() == id) {
                return true;
            }
        }
        false
    }

    /// The tenant that a request is about, and the person too if the caller is only a member there.
    fn choose(
        &self,
        tenant: Option<&str>,
        person: Option<&str>,
    ) -> Result<(&str, Option<&str>), AdminError> {
        let found = match tenant {
            Some(name) => self.roles.get_key_value(name),
            None if self.roles.len() == 1 => self.roles.first_key_value(),
            None => {
                return Err(ApiError::in_field(
                    Code::MissingField,
                    "tenant",
                    "is required, since you have a role in several",
                )
                .into());
            }
        };
        match found {
            None => Err(not_permitted("None of your roles allows this in that tenant.")),
            Some((tenant, Role::TenantAdmin)) => Ok((tenant, None)),
            Some((tenant, _)) if person.is_none_or(|name| name == self.person) => {
                Ok((tenant, Some(self.person)))
            }
            Some(_) => Err(not_permitted("A member may do this only for themselves.")),
        }
    }

    /// The query is written anew, so that the handler cannot read it in another way than it was checked.
    fn narrow_query(
        &self,
        mut request: Request,
        person_parameter: &str,
    ) -> Result<Request, AdminError> {
        let query = request.uri().query().unwrap_or_default();
        let mut pairs: BTreeMap<String, String> =
            form_urlencoded::parse(query.as_bytes()).into_owned().collect();
        let given = |name| pairs.get(name).map(String::as_str);
        let (tenant, person) = self.choose(given("tenant"), given(person_parameter))?;
        pairs.insert("tenant".into(), tenant.into());
        pairs.extend(person.map(|name| (person_parameter.into(), name.into())));
        let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish();
        let uri = Uri::try_from(format!("{}?{query}", request.uri().path()));
        *request.uri_mut() =
            uri.map_err(|_| ApiError::new(Code::InvalidValue, "The query is too long."))?;
        Ok(request)
    }

    async fn narrow_new_key(
        &self,
        gateway: &Gateway,
        request: Request,
    ) -> Result<Request, AdminError> {
        let (head, body) = request.into_parts();
        let Input(mut fields): Input<Map<String, Value>> = Request::new(body).extract().await?;
        let text = |name| fields.get(name).and_then(Value::as_str);
        let named = text("tenant").map(|name| gateway.store.directory.tenant_name(name));
        let (tenant, person) = self.choose(named.as_deref(), text("owner"))?;
        if let Some(field) = fields
            .keys()
            .find(|field| person.is_some() && !FIELDS_OF_A_MEMBERS_KEY.contains(&field.as_str()))
        {
            return Err(not_permitted(format!(
                "A member may not set '{}' on a key.",
                excerpt(field, 64)
            )));
        }
        fields.insert("tenant".into(), tenant.into());
        fields.extend(person.map(|name| ("owner".into(), name.into())));
        let body = Value::Object(fields).to_string();
        if person.is_some() && body.len() > MAX_BYTES_OF_A_MEMBERS_KEY {
            return Err(not_permitted(format!(
                "A member's key may have {MAX_BYTES_OF_A_MEMBERS_KEY} bytes of settings."
            )));
        }
        Ok(Request::from_parts(head, Body::from(body)))
    }
}

fn not_permitted(message: impl Into<String>) -> AdminError {
    ApiError::new(Code::NotPermitted, message).into()
}
