//! Builds the router and its OpenAPI document together, from the types of the handlers.

use std::sync::Arc;

use axum::extract::State;
use axum::handler::Handler;
use axum::routing::{MethodFilter, on};
use axum::{Extension, Json, Router};
use http::{HeaderMap, Method, Uri};
use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, SchemaGenerator};
use serde_json::{Value, json};
use tacho_core::api::error::Envelope;

use super::access::{Access, CSRF_HEADER};
use super::error::AdminError;
use super::extract::{EndUserPath, IdempotencyKey, Input, Operator, Path, Query, TenantPath};
use super::reply::{Created, NoContent};
use crate::app::Gateway;

#[derive(Default)]
pub(super) struct Api {
    pub router: Router<Arc<Gateway>>,
    routes: Vec<Route>,
}

struct Route {
    method: &'static str,
    path: &'static str,
    summary: &'static str,
    /// The operation id's first word is the operation's tag.
    id: &'static str,
    access: Access,
    describe: fn(&mut Operation<'_>),
}

/// One operation while it is being described.
pub(super) struct Operation<'a> {
    path: &'static str,
    inputs: &'a mut SchemaGenerator,
    outputs: &'a mut SchemaGenerator,
    parameters: Vec<Value>,
    json: Value,
}

/// Something that a handler takes or gives.
pub(super) trait Describe {
    fn describe(operation: &mut Operation<'_>);
}

/// A handler, with what it takes as axum has it.
pub(super) trait Signature<Takes> {
    fn describe(operation: &mut Operation<'_>);
}

impl Api {
    /// `line` is a method and a path.
    pub fn route<H, T: 'static>(
        mut self,
        line: &'static str,
        id: &'static str,
        access: Access,
        handler: H,
        summary: &'static str,
    ) -> Api
    where
        H: Handler<T, Arc<Gateway>> + Signature<T>,
    {
        let (method, path) = line.split_once(' ').expect("a method and a path");
        let filter =
            method.parse::<Method>().ok().and_then(|parsed| MethodFilter::try_from(parsed).ok());
        self.router = self.router.route(path, on(filter.expect("a method"), handler));
        self.routes.push(Route { method, path, summary, id, access, describe: H::describe });
        self
    }

    pub fn rules(&self) -> Vec<((&'static str, &'static str), Access)> {
        self.routes.iter().map(|route| ((route.method, route.path), route.access)).collect()
    }

    pub fn document(&self) -> Value {
        let settings = SchemaSettings::draft2020_12()
            .with(|settings| settings.definitions_path = "/components/schemas".into());
        // What may be sent differs from what comes back, so the two cannot share named schemas.
        let inputs = settings.clone().with(|settings| settings.inline_subschemas = true);
        let mut inputs = inputs.for_deserialize().into_generator();
        let mut outputs = settings.for_serialize().into_generator();
        let mut paths = Value::Null;
        for route in &self.routes {
            paths[route.path][route.method.to_lowercase()] =
                route.operation(&mut inputs, &mut outputs);
        }
        json!({
            "openapi": "3.1.0",
            "info": {"title": "Tacho admin API", "version": env!("CARGO_PKG_VERSION")},
            "security": [{"admin_token": []}],
            "paths": paths,
            "components": {
                "schemas": outputs.take_definitions(true),
                "securitySchemes": {"admin_token": {"type": "http", "scheme": "bearer"}},
            },
        })
    }
}

impl Route {
    fn operation(&self, inputs: &mut SchemaGenerator, outputs: &mut SchemaGenerator) -> Value {
        let tag = self.id.split('_').next();
        let json = json!({"operationId": self.id, "tags": [tag], "summary": self.summary, "x-roles": self.access.roles(self.method == "GET")});
        let mut operation =
            Operation { path: self.path, inputs, outputs, parameters: Vec::new(), json };
        (self.describe)(&mut operation);
        operation.fails(401, "The token or the session is missing or not valid");
        operation.fails(
            403,
            &format!(
                "The caller's roles do not allow it, or a session's change lacks {CSRF_HEADER}"
            ),
        );
        if self.method != "GET" {
            operation.fails(404, "Something that it names does not exist");
            operation.fails(409, "It conflicts with what is there");
        }
        operation.json["parameters"] = operation.parameters.into();
        operation.json
    }
}

impl Operation<'_> {
    pub fn answers<T: JsonSchema>(&mut self, status: u16, media_type: &str, meaning: &str) {
        let response = &mut self.json["responses"][status.to_string()];
        response["description"] = meaning.into();
        response["content"][media_type]["schema"] = self.outputs.subschema_for::<T>().into();
    }

    pub fn fails(&mut self, status: u16, meaning: &str) {
        self.answers::<Envelope>(status, "application/json", meaning);
    }
}

macro_rules! signature {
    ($($taken:ident),*) => {
        impl<F, JsonResult, Marker, $($taken: Describe),*> Signature<(Marker, $($taken,)*)> for F
        where
            F: FnOnce($($taken),*) -> JsonResult,
            JsonResult: Future<Output: Describe>,
        {
            fn describe(operation: &mut Operation<'_>) {
                $($taken::describe(operation);)*
                <JsonResult::Output as Describe>::describe(operation);
            }
        }
    };
}

signature!();
signature!(A);
signature!(A, B);
signature!(A, B, C);
signature!(A, B, C, D);
signature!(A, B, C, D, E);

impl<T> Describe for State<T> {
    fn describe(_: &mut Operation<'_>) {}
}

impl Describe for Uri {
    fn describe(_: &mut Operation<'_>) {}
}

impl Describe for HeaderMap {
    fn describe(_: &mut Operation<'_>) {}
}

impl<T> Describe for Extension<T> {
    fn describe(_: &mut Operation<'_>) {}
}

impl<T> Describe for Option<Extension<T>> {
    fn describe(_: &mut Operation<'_>) {}
}

impl Describe for Operator {
    fn describe(operation: &mut Operation<'_>) {
        operation.parameters.push(json!({
            "name": super::ACTOR_HEADER, "in": "header", "schema": {"type": "string"},
            "description": "Who makes the change, for the audit trail",
        }));
    }
}

impl Describe for IdempotencyKey {
    fn describe(operation: &mut Operation<'_>) {
        operation.parameters.push(json!({
            "name": IdempotencyKey::HEADER, "in": "header", "schema": {"type": "string"},
            "description": "A second call with the same value makes nothing, and gives what the first made",
        }));
    }
}

impl Describe for Path {
    fn describe(operation: &mut Operation<'_>) {
        for name in operation.path.split(['{', '}']).skip(1).step_by(2) {
            let schema = json!({"type": "string", "minLength": 1});
            operation
                .parameters
                .push(json!({"name": name, "in": "path", "required": true, "schema": schema}));
        }
        operation.fails(404, "Something that it names does not exist");
    }
}

impl Describe for TenantPath {
    fn describe(operation: &mut Operation<'_>) {
        Path::describe(operation);
    }
}

impl Describe for EndUserPath {
    fn describe(operation: &mut Operation<'_>) {
        Path::describe(operation);
    }
}

impl<T: JsonSchema> Describe for Query<T> {
    fn describe(operation: &mut Operation<'_>) {
        let mut fields = T::json_schema(operation.inputs).to_value()["properties"].take();
        for (name, schema) in fields.as_object_mut().into_iter().flatten() {
            leave_out_null(schema);
            let meaning = schema.as_object_mut().and_then(|schema| schema.remove("description"));
            let mut parameter = json!({"name": name, "in": "query", "schema": schema});
            for meaning in meaning.into_iter() {
                parameter["description"] = meaning;
            }
            operation.parameters.push(parameter);
        }
        operation.fails(400, "A parameter or the body is not valid");
    }
}

impl<T: JsonSchema, const MAX_MIB: usize> Describe for Input<T, MAX_MIB> {
    fn describe(operation: &mut Operation<'_>) {
        let schema = T::json_schema(operation.inputs);
        operation.json["requestBody"] = json!({
            "required": schema.get("required").is_some(),
            "content": {"application/json": {"schema": schema}},
        });
        operation.fails(400, "A parameter or the body is not valid");
        operation.fails(413, &format!("The body is over {MAX_MIB} MiB"));
    }
}

impl<T: Describe> Describe for Result<T, AdminError> {
    fn describe(operation: &mut Operation<'_>) {
        T::describe(operation);
        operation.fails(503, "The store cannot be used");
    }
}

impl<T: JsonSchema> Describe for Json<T> {
    fn describe(operation: &mut Operation<'_>) {
        operation.answers::<T>(200, "application/json", "Done");
    }
}

impl<T: JsonSchema> Describe for Created<T> {
    fn describe(operation: &mut Operation<'_>) {
        operation.answers::<T>(201, "application/json", "Created");
    }
}

impl Describe for NoContent {
    fn describe(operation: &mut Operation<'_>) {
        operation.json["responses"]["204"] = json!({"description": "Done"});
    }
}

/// A query has no null: a parameter is either given or left out.
fn leave_out_null(schema: &mut Value) {
    let Some(schema) = schema.as_object_mut() else { return };
    schema.retain(|_, value| !value.is_null());
    for keyword in ["type", "enum", "anyOf"] {
        if let Some(Value::Array(choices)) = schema.get_mut(keyword) {
            choices.retain(|choice| {
                !(choice.is_null() || choice == "null" || choice["type"] == "null")
            });
        }
    }
    if let Some(Value::Array(types)) = schema.get("type").filter(|types| types.get(1).is_none()) {
        schema["type"] = types[0].clone();
    }
}
