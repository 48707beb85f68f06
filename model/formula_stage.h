#pragma once

#include "model/expression_node.h"
#include "model/stage_definition.h"

namespace troupe::modeling {

/// Expressions as a stage.
class FormulaStage final : public StageDefinition {
 public:
  struct Term {
    Meaning meaning;
    std::vector<std::size_t> operands;
    std::size_t place = 0;  ///< In `nodes` for an operator, and in `parameters` for a weight.
  };

  FormulaStage(Wiring given, const std::vector<Expression>& expressions);

  graph::Graph lower(const LoweringRequest& request) const override;

  std::vector<Term> terms;           ///< Each after its operands.
  std::vector<std::size_t> results;  ///< An operator's term for each output, and no two the same.

 private:
  void add_terms(const Expression& root, std::map<const Expression::Node*, std::size_t>& places);
  void add_term(Term term);
  void add_node(const Operator& used);

  std::map<std::string, int> name_counts_;
};

}  // namespace troupe::modeling
