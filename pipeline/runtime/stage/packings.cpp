#include "pipeline/runtime/stage/packings.h"

namespace troupe::pipeline {
namespace {

/// `packing` is the order that this use could take.
void note_use(Packings& packings, const Program& program, const Location& location, Packing packing = {}) {
  if (location.space != Location::Space::state) return;
  const StateTensor& tensor = program.state[location.index];
  if (packing && (tensor.key.kind != StateKey::Kind::weight || packing->size() != tensor.type.bytes()))
    packing.reset();
  Packing& agreed = packings.try_emplace(tensor.key, packing).first->second;
  if (agreed != packing) agreed.reset();
}

void note_uses(Packings& packings, const Program& program, const Instruction& instruction) {
  note_use(packings, program, instruction.output);
  for (std::size_t place = 0; place < instruction.inputs.size(); ++place) {
    note_use(packings, program, instruction.inputs[place],
             place == 1 ? kernels::host::Packing::of(instruction.call) : Packing{});
  }
}

}  // namespace

Packings choose_packings(std::span<const SharedProgram> programs, int stage) {
  Packings packings;
  for (const SharedProgram& program : programs) {
    for (const int task : program->tasks_of_stage[stage]) {
      for (const Instruction& instruction : program->tasks[task].instructions)
        note_uses(packings, *program, instruction);
    }
    for (const Transfer& transfer : program->transfers) {
      for (const Transfer::Piece& piece : transfer.pieces) {
        if (transfer.from == stage) note_use(packings, *program, piece.source);
        if (transfer.to == stage) note_use(packings, *program, piece.destination);
      }
    }
  }
  return packings;
}

bool repack(std::byte* tensor, Packing& present, const Packing& wanted) {
  if (present == wanted) return false;
  if (present) present->unpack(tensor);
  if (wanted) wanted->pack(tensor);
  present = wanted;
  return true;
}

}  // namespace troupe::pipeline
