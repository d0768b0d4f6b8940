//! Assembles dense MLPs and experts.

use tacho_kernels::{Experts, Norm, Routing, Weighting};

use super::assembler::{Assembler, Loader, Role};
use super::{BlockOf, BodyOf, names};
use crate::checkpoint::Tensor;
use crate::checkpoint::family::{NormPlacement, Quirks};
use crate::checkpoint::shape::ExpertShape;
use crate::checkpoint::weights::{Body, Branch, Operation};
use crate::error::Result;

impl<L: Loader> Assembler<'_, L> {
    /// `width` is that of the dense MLP, if there is one.
    pub(super) fn feed_forward(&mut self, width: usize) -> Result<BlockOf<L>> {
        let hidden = self.shape.hidden;
        let norm = if self.shape.family.norms == NormPlacement::Around {
            names::MLP_INPUT_NORM
        } else {
            names::MLP_NORM
        };
        let norm_weights = self.index.get(&self.weight_name(norm)).cloned();
        let first = match self.shape.experts {
            Some(experts) if width == 0 => self.experts(experts)?,
            _ => self.mlp(width)?,
        };
        let mut block = self.block(first, norm, names::MLP_OUTPUT_NORM)?;
        match self.shape.experts {
            // Gemma 4 has experts beside a dense MLP, and each has norms of its own.
            Some(experts) if width > 0 => {
                block.branches[0].output_norm = Some(self.norm(names::DENSE_OUTPUT_NORM, hidden)?);
                block.branches.push(Branch {
                    input_norm: Some(self.norm(names::EXPERTS_NORM, hidden)?),
                    body: self.experts(experts)?,
                    output_norm: Some(self.norm(names::EXPERTS_OUTPUT_NORM, hidden)?),
                });
            }
            // A shared expert takes the same norm as the others, so its weights are taken a second time.
            Some(ExpertShape { shared_width: width @ 1.., .. }) => {
                if let Some(weights) = norm_weights {
                    self.index.insert(self.weight_name(norm), weights);
                }
                let input_norm = Some(self.norm(norm, hidden)?);
                block.branches.push(Branch {
                    input_norm,
                    body: self.shared_expert(width)?,
                    output_norm: None,
                });
            }
            _ => {}
        }
        Ok(block)
    }

    fn mlp(&mut self, width: usize) -> Result<BodyOf<L>> {
        let hidden = self.shape.hidden;
        let operation = if self.shape.family.is_encoder() {
            Operation::Mlp {
                up: self.linear(names::UP, width, hidden, Role::Layer)?,
                activation: self.activation(),
            }
        } else {
            let parts = if self.has(names::GATE_AND_UP) && !self.has(names::GATE) {
                self.weight(names::GATE_AND_UP, 2 * width, hidden)?.deinterleave(width)
            } else {
                [self.weight(names::GATE, width, hidden)?, self.weight(names::UP, width, hidden)?]
            };
            Operation::GatedMlp {
                gate_and_up: self.loader.matrix(&parts, Role::Layer)?,
                gate: self.shape.gate,
            }
        };
        Ok(Body::Projected(operation, self.linear(names::DOWN, hidden, width, Role::Layer)?))
    }

    fn experts(&mut self, ExpertShape { routing, width, .. }: ExpertShape) -> Result<BodyOf<L>> {
        let hidden = self.shape.hidden;
        let count = routing.experts;
        let [gates, ups, downs] = self.expert_matrices(count, width)?;
        let mut experts = self.with_matrices(routing, [gates, ups, downs])?;
        if self.shape.family.quirks == Quirks::GptOss {
            experts.biases = Some(self.expert_biases(count, width)?);
        }
        let mut router_norm = None;
        if self.shape.family.is_gemma() {
            experts.scales = Some(self.named_vector(names::EXPERT_SCALES, count, |scale| scale)?);
            let weight = self.named_vector(names::ROUTER_NORM, hidden, |weight| {
                weight / (hidden as f32).sqrt()
            })?;
            router_norm = Some(Norm::rms(weight, self.shape.epsilon));
        }
        Ok(Body::Experts {
            router_norm,
            router: self.linear(names::ROUTER, count, hidden, Role::Exact)?,
            experts,
        })
    }

    /// One expert, whose weight is the sigmoid of its logit.
    fn shared_expert(&mut self, width: usize) -> Result<BodyOf<L>> {
        let hidden = self.shape.hidden;
        let matrices = [
            self.weight(names::SHARED_GATE, width, hidden)?,
            self.weight(names::SHARED_UP, width, hidden)?,
            self.weight(names::SHARED_DOWN, hidden, width)?,
        ];
        Ok(Body::Experts {
            router_norm: None,
            router: self.linear(names::SHARED_ROUTER, 1, hidden, Role::Exact)?,
            experts: self.with_matrices(
                Routing { experts: 1, used: 1, weighting: Weighting::Sigmoid },
                matrices,
            )?,
        })
    }

    fn with_matrices(
        &mut self,
        routing: Routing,
        [gates, ups, downs]: [Tensor; 3],
    ) -> Result<Experts<L::Matrix, L::Vector>> {
        Ok(Experts {
            routing,
            gate: self.shape.gate,
            gate_and_up: self.loader.matrix(&[gates, ups], Role::Experts(routing))?,
            down: self.loader.matrix(&[downs], Role::Experts(routing))?,
            biases: None,
            scales: None,
        })
    }

    /// The gates, the ups and the downs of all experts, from each of the ways in which files keep them.
    fn expert_matrices(&mut self, count: usize, width: usize) -> Result<[Tensor; 3]> {
        let hidden = self.shape.hidden;
        let experts = format!("{}mlp.experts", self.prefix);
        if self.index.has(&format!("{experts}.0.gate_proj.weight")) {
            let mut stack = |part: &str, rows, width| {
                let each = (0..count).map(|expert| {
                    self.index.take(&format!("{experts}.{expert}.{part}.weight"), rows, width)
                });
                each.collect::<Result<_>>().map(Tensor::stacked)
            };
            return Ok([
                stack("gate_proj", width, hidden)?,
                stack("up_proj", width, hidden)?,
                stack("down_proj", hidden, width)?,
            ]);
        } else if self.shape.family.quirks == Quirks::GptOss && !self.is_gguf() {
            let both = self.index.take_mxfp4(
                &format!("{experts}.gate_up_proj"),
                count * 2 * width,
                hidden,
            )?;
            let [gates, ups] = both.deinterleave(1);
            return Ok([
                gates,
                ups,
                self.index.take_mxfp4(&format!("{experts}.down_proj"), count * hidden, width)?,
            ]);
        }
        let [gates, ups] = if self.has(names::EXPERT_GATES) {
            let gates = self.weight(names::EXPERT_GATES, count * width, hidden)?;
            [gates, self.weight(names::EXPERT_UPS, count * width, hidden)?]
        } else {
            self.weight(names::EXPERT_GATES_AND_UPS, count * 2 * width, hidden)?.deinterleave(width)
        };
        Ok([gates, ups, self.weight(names::EXPERT_DOWNS, count * hidden, width)?])
    }

    /// In safetensors, gpt-oss's gates and ups take turns.
    fn expert_biases(&mut self, count: usize, width: usize) -> Result<[L::Vector; 3]> {
        let downs = self.bias(names::EXPERT_DOWNS, count, self.shape.hidden)?;
        let (gates, ups, step) = if self.is_gguf() {
            (
                self.bias(names::EXPERT_GATES, count, width)?,
                self.bias(names::EXPERT_UPS, count, width)?,
                1,
            )
        } else {
            let both = self.bias(names::EXPERT_GATES_AND_UPS, count, 2 * width)?;
            (both.clone(), both, 2)
        };
        let mut vector = |tensor: Tensor, first, step| {
            self.loader
                .vector(|| Ok(tensor.values()?.into_iter().skip(first).step_by(step).collect()))
        };
        Ok([vector(gates, 0, step)?, vector(ups, step - 1, step)?, vector(downs, 0, 1)?])
    }
}
