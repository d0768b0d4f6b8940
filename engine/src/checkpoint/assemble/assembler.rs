//! Takes tensors by name, and has a loader make matrices, vectors and norms of them.

use tacho_kernels::formats::Rows;
use tacho_kernels::{Norm, Routing};

use super::names::Name;
use crate::checkpoint::index::Index;
use crate::checkpoint::weights::Linear;
use crate::checkpoint::{Naming, Shape, Tensor};
use crate::error::Result;

/// Puts weights on a device, or only takes note of them.
pub(crate) trait Loader {
    type Matrix;
    type Vector;

    fn matrix(&mut self, parts: &[Tensor], role: Role) -> Result<Self::Matrix>;

    /// A loader that needs no values does not ask for them.
    fn vector(&mut self, values: impl FnOnce() -> Result<Vec<f32>>) -> Result<Self::Vector>;
}

/// What a matrix is for, which decides how it may be quantised and how much of it a step reads.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Role {
    Table,
    Head,
    Layer,
    Experts(Routing),
    /// Small, and too important to be rounded, as a router is.
    Exact,
}

pub(super) struct Assembler<'a, L> {
    pub shape: &'a Shape,
    pub naming: &'a Naming,
    pub index: Index,
    pub loader: &'a mut L,
    /// What names start with: the text model's prefix, or a layer's.
    pub prefix: String,
}

pub(super) type LinearOf<L> = Linear<<L as Loader>::Matrix, <L as Loader>::Vector>;

impl Role {
    pub fn is_inner(self) -> bool {
        matches!(self, Role::Layer | Role::Experts(_))
    }
}

impl<L: Loader> Assembler<'_, L> {
    pub fn is_gguf(&self) -> bool {
        matches!(self.naming, Naming::Gguf)
    }

    /// The full name that the file has with one of these endings, or else the usual one.
    pub fn spell(&self, name: Name, endings: &[&str]) -> String {
        let stems = if self.is_gguf() { name.1 } else { name.0 };
        let mut all = stems.iter().flat_map(|stem| {
            let stem =
                stem.strip_prefix('/').map_or_else(|| format!("{}{stem}", self.prefix), Into::into);
            endings.iter().map(move |ending| format!("{stem}{ending}"))
        });
        all.clone().find(|name| self.index.has(name)).or_else(|| all.next()).unwrap_or_default()
    }

    /// Parameters that are not a module's have no `.weight`.
    pub fn weight_name(&self, name: Name) -> String {
        self.spell(name, &[".weight", ""])
    }

    pub fn has(&self, name: Name) -> bool {
        self.index.has(&self.weight_name(name))
    }

    pub fn weight(&mut self, name: Name, rows: usize, width: usize) -> Result<Tensor> {
        self.index.take(&self.weight_name(name), rows, width)
    }

    pub fn has_bias(&self, name: Name) -> bool {
        self.index.has(&self.spell(name, &[".bias", "_bias"]))
    }

    pub fn bias(&mut self, name: Name, rows: usize, width: usize) -> Result<Tensor> {
        self.index.take(&self.spell(name, &[".bias", "_bias"]), rows, width)
    }

    /// The tensors' values end to end, each changed by `change`.
    pub fn vector(&mut self, parts: &[Tensor], change: impl Fn(f32) -> f32) -> Result<L::Vector> {
        self.loader.vector(|| {
            let values = parts.iter().map(Tensor::values).collect::<std::io::Result<Vec<_>>>()?;
            Ok(values.into_iter().flatten().map(change).collect())
        })
    }

    pub fn named_vector(
        &mut self,
        name: Name,
        width: usize,
        change: impl Fn(f32) -> f32,
    ) -> Result<L::Vector> {
        let tensor = self.weight(name, 1, width)?;
        self.vector(&[tensor], change)
    }

    pub fn norm(&mut self, name: Name, width: usize) -> Result<Norm<L::Vector>> {
        self.scaled_norm(name, width, 1.0)
    }

    /// A norm of the family's kind, whose output is `factor` times larger.
    pub fn scaled_norm(
        &mut self,
        name: Name,
        width: usize,
        factor: f32,
    ) -> Result<Norm<L::Vector>> {
        let family = self.shape.family;
        let added = if family.adds_one_to_norms && !self.is_gguf() { 1.0 } else { 0.0 };
        let weight = self.named_vector(name, width, |weight| (weight + added) * factor)?;
        let bias = family.is_encoder().then(|| self.bias(name, 1, width)).transpose()?;
        let bias = bias.map(|bias| self.vector(&[bias], |bias| bias * factor)).transpose()?;
        Ok(Norm { weight, bias, epsilon: self.shape.epsilon })
    }

    /// It has a bias if the file has one, and must in an encoder.
    pub fn linear(
        &mut self,
        name: Name,
        outputs: usize,
        inputs: usize,
        role: Role,
    ) -> Result<LinearOf<L>> {
        let weight = self.weight(name, outputs, inputs)?;
        let has_bias = self.has_bias(name) || self.shape.family.is_encoder();
        let bias = has_bias.then(|| self.bias(name, 1, outputs)).transpose()?;
        let bias = bias.map(|bias| self.vector(&[bias], |bias| bias)).transpose()?;
        self.joined(&[weight], bias, role)
    }

    /// One projection of several, one below the other.
    pub fn joined(
        &mut self,
        parts: &[Tensor],
        bias: Option<L::Vector>,
        role: Role,
    ) -> Result<LinearOf<L>> {
        let outputs = parts.iter().map(|part| part.layout().rows).sum();
        Ok(Linear {
            matrix: self.loader.matrix(parts, role)?,
            bias,
            inputs: parts[0].layout().width,
            outputs,
        })
    }
}
