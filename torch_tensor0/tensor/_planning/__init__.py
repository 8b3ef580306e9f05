"""From spaces to stride layouts and block products. Nothing here touches an array of values."""
