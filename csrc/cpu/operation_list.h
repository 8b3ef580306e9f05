// Builds the operations of a section, and links them into chains. See [Chains] in machine.h.
#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "cpu/machine.h"

namespace tensor0::cpu {

class OperationList {
 public:
  const Operation* data() const { return operations_.data(); }
  size_t size() const { return operations_.size(); }
  Operation& operator[](size_t position) { return operations_[position]; }

  // If a result `is_read_once`, and its reader comes next, it never reaches its register.
  void append(Operation operation, bool is_read_once = false) {
    if (chain_length_ >= kLongestChain) end_chain();
    for (int i = 0; i < 3 && is_chained(operation) && latest_.position >= 0; ++i) {
      Operation& before = operations_[latest_.position];
      if (operation.sources[i] != Source::own || operation.operands[i] != before.result) continue;
      operation.sources[i] = Source::latest;
      before.writes_register = !latest_.is_read_once;
    }
    operation.form = form_of(operation);
    chain_length_ = is_chained(operation) ? chain_length_ + 1 : 0;
    if (may_leave_chain(operation)) latest_ = {};
    if (gives_latest(operation)) latest_ = {std::ssize(operations_), is_read_once};
    operations_.push_back(operation);
  }

  // The machine can be asked to run up to here.
  void end_chain() {
    if (std::exchange(chain_length_, 0) > 0) append({.action = Action::stop});
  }

  // What is appended until the matching `close_skip` is what `skip` jumps over.
  void open_skip(const Operation& skip) {
    append(skip);
    skips_.push_back({size() - 1, chain_length_});
  }

  void close_skip() {
    const auto [position, chain_length] = skips_.back();
    skips_.pop_back();
    operations_[position].place = static_cast<int32_t>(size() - position - 1);
    chain_length_ = std::max(chain_length_, chain_length);
    latest_ = {};
  }

 private:
  struct Latest {
    int64_t position = -1;  // Of the operation that gave it, if it is still at hand.
    bool is_read_once = false;
  };

  struct OpenSkip {
    size_t position;
    int32_t chain_length;
  };

  std::vector<Operation> operations_;
  std::vector<OpenSkip> skips_;
  Latest latest_;
  int32_t chain_length_ = 0;
};

}  // namespace tensor0::cpu
