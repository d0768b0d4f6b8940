//! What a request was when it came, where its JSON body no longer tells.

use std::borrow::Cow;

use super::endpoint::Route;
use super::form::File;
use crate::pricing::Quantity;

#[derive(Clone, Debug, Default)]
pub struct Origin {
    /// The route that the client called, if the request was converted from another product's API.
    pub client_route: Option<Route>,
    /// The files of a multipart form, whose other fields are the body.
    pub files: Vec<File>,
    /// The length of the sound among them.
    pub seconds: Quantity,
    /// Whether the client asked for fill-in-the-middle, even if its suffix is empty.
    pub is_fim: bool,
    /// How much of the prompt's end was the `prompt` of `/infill`, which llama.cpp tokenises apart from the prefix.
    pub infill_prompt_bytes: usize,
    /// Ollama's `think`.
    pub think: Option<Think>,
    /// The members of the body that engines read, and that a hosted API would refuse.
    pub engine_fields: Vec<String>,
    /// The client's fields that the conversion left out.
    pub ignored: Vec<Cow<'static, str>>,
    /// Cohere's `top_n`, which not every engine obeys.
    pub top_n: Option<usize>,
    /// llama.cpp's `response_fields`, which would hide the counts if the engine applied it.
    pub response_fields: Option<Vec<String>>,
    /// Whether the request only asks for its model to be loaded or unloaded, as Ollama's does with no prompt.
    pub load: Option<Load>,
    /// The response whose conversation the gateway has written into `input`.
    pub previous_response_id: Option<String>,
    /// Whether the gateway will keep the response, so that the upstream need not.
    pub is_kept: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Think {
    Off,
    /// With an effort such as `low`, if one was named.
    On(Option<String>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Load {
    Load,
    Unload,
}
